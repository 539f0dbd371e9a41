from walferry.cli import main

main()
