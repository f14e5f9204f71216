"""Runs each compiler of a build: ``python __main__.py FOLDER COMMAND...``

It starts once for each source, so it imports little, and nothing from outside this folder.
"""
