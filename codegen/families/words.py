"""How users spell a switch, in a build option or in the environment."""

ON = ("on", "1", "true", "yes")
OFF = ("off", "0", "false", "no", "none")
