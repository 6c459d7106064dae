from polyrail.models.config import Config
from polyrail.models.llama import Llama


class Qwen2(Llama):
    """Llama with biased queries, keys and values, and an optional window in the later blocks."""

    default_context = 32768

    def biases(self, config: Config) -> tuple[bool, bool, bool]:
        return True, False, False

    def window(self, config: Config, block: int) -> int | None:
        if not config.flag("use_sliding_window", False):
            return None
        match config.values.get("layer_types"):
            case None:
                slides = block >= config.number("max_window_layers", 28)
            case list(kinds) if block < len(kinds):
                slides = kinds[block] == "sliding_attention"
            case _:
                raise config.complaint("layer_types", "a list with an entry for each layer")
        return config.size("sliding_window", 4096) if slides else None
