from benchmarks.gpu.attention import main

main()
