"""The DeepSpeed engines, ZeRO stages 1 to 3, and their JSON configs."""
