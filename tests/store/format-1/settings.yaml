# The configuration under which the files beside this one were written. Never change any of them:
# a new format gets a new folder.
providers:
  b:
    limits: {rpd: 3, rpm: 50, usd: 5/week}
    models: {m: {price: {input: 1, output: 2}}}
  e:
    limits: {concurrency: 1, tokens: 1000000/5h}
    models: {m: {price: {input: 1, output: 2}}}
routes:
  main: {targets: [a/m, b/m]}
jobs:
  brief: {route: main, schedule: "0 0 * * *"}
  stuck: {route: main, grace: 1h}
