"""The encoder on a GPU: `provider` checks it, `backend` batches, and `packed` or `padded` computes."""
