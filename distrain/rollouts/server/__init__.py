"""`rollout.server`: a vLLM or SGLang server samples in place of the training ranks. Only rank 0 talks to it."""
