"""Training. Start with `loop`: sample, read, compare, update"""
