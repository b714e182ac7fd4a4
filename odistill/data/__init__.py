"""Examples, file formats, scores and safe writes"""
