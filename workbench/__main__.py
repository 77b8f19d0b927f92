from sharedparts.cli.commands import main

main()
