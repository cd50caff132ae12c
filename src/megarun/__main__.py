from megarun.cli import main

main()
