"""Decides what each step computes, and which KV cache blocks it uses. It holds no tensors."""
