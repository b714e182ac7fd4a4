"""The speed tricks, each equal to a plain twin"""
