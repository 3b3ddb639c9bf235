"""Operators on keys: later steps of an episode, starts of whole windows, and overwriting.

Whole windows are drawn from a table of all steps, by environment and oldest first, with `steps`
places for each environment. A place's weight is that of the window which ends there, or 0. Weights
are integers, so that their sums, and with them the draws, are the same in any order of adding.
"""
