from hvrun._cli.entry_points import parse_args, run_commandline
