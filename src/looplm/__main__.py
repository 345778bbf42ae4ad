from looplm.cli import main

main()
