from edgesod.cli import main

main()
