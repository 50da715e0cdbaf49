"""What training minimises. Every loss is a sum over a global count, so micro-batching cannot change it."""
