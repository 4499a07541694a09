from psbench.cli import main

main()
