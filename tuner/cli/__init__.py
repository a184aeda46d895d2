"""The command line: the only code that prints or exits.

Nothing heavy is imported until the arguments are parsed, so that --help is instant.
"""
