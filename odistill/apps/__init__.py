"""The commands, the notebook panels and the demo"""
