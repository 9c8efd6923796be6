from checkpoint.cli.commands import main

main()
