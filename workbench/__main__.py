from sharedparts.cli import main

main()
