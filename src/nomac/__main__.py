from nomac.cli import main

main()
