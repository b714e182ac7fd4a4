"""The lessons' tiny models, experiments and exercises"""
