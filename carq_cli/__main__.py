from carq_cli.cli import main

main()
