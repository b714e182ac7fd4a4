"""Training. Start with `loop`: sample, read, compare, update. `on_policy` and the others are in `calls`"""
