from shardload._cli.app import main

main()
