"""`python -m cotinterp`, the form that launchers start."""

from cotinterp.cli import main

main()
