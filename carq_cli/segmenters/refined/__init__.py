"""`--refine`: the default mode makes a draft, and the propagation engine redraws it.

The draft decides which objects there are, their classes and their ids.
"""
