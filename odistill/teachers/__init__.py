"""A teacher behind a server"""
