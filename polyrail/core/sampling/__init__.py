"""From logits to tokens: sampling, beam search, structured output and speculation."""
