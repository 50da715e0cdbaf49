"""From a record to the token ids that inference would see, and which of them are learned."""
