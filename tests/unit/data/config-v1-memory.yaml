version: 1
memoryBudget: 64Mi
forwards:
  - {name: db, listen: 5432, target: {name: db, port: 5432}}
