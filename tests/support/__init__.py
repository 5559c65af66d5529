"""What tests share: handles on the real cluster and on processes, plain clients, and a scripted apiserver."""
