"""From a hub name or a folder to a model whose weights are on the device."""
