"""The ``tune`` command: builds the candidates, drops the wrong ones, and times the rest."""
