from xguard.cli import main

main()
