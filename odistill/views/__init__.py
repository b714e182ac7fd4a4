"""Results as HTML, text and figures. A view never runs a model"""
