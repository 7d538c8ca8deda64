rank: 16  # train adapters of this rank and freeze the rest
