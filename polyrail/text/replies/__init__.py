"""How a model writes its thoughts and tool calls: the format, how it is learnt, and its parser."""
