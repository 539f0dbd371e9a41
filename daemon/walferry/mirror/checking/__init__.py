"""Compares the target with the topics.

`comparison` compares one table. `verification` is `mirror --verify`, and `routine` is what a running mirror
does by itself. Either leaves a difference in `walferry.mirror_checks`, where the mirror that has the target's
lock finds it, and reloads that table.
"""
