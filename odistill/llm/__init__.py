"""A model, its chat format, the hub and adapters"""
