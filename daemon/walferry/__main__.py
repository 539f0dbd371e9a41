"""Runs the command line, for `python -m walferry`."""

from walferry.cli import main

main()
