"""GRPO: the engine samples answers, rewards rank them, and the trainer learns from them."""
