# Rollyard's deployments. `prefect deploy --all` makes them on pools that exist already;
# `rollyard deploy` reads this file too, and makes the pools and all else. See docs/guides/deployments.md.
name: rollyard
pull: []  # Rollyard is installed on every pool, and your own code travels through the store

definitions:
  variables: &variables
    env:
      PREFECT_FLOWS_HEARTBEAT_FREQUENCY: "30"
      PREFECT_CLIENT_RETRY_EXTRA_CODES: "500"  # the answer while PostgreSQL restarts
  # Parents have a pool of their own, so that a pool's limit cannot make them wait for themselves.
  parents: &parents
    name: rollyard
    job_variables: *variables

deployments:
  - name: pipeline
    entrypoint: rollyard.flows.deployed.pipeline
    work_pool: *parents

  - name: nightly  # off until it is given a config
    entrypoint: rollyard.flows.deployed.nightly
    work_pool: *parents
    parameters:
      preset: cartpole
      overrides: ""
    schedules:
      - slug: nightly
        cron: "0 2 * * *"
        timezone: UTC
        active: false

  - name: retrain  # off until it is given a model and a config
    entrypoint: rollyard.flows.deployed.retrain
    work_pool: *parents
    schedules:
      - slug: retrain
        cron: "0 3 * * *"
        timezone: UTC
        active: false

  - name: evaluate
    entrypoint: rollyard.flows.deployed.evaluate
    work_pool: *parents

  - name: rollout
    entrypoint: rollyard.flows.deployed.rollout
    work_pool: *parents

  # One for each pool that steps are placed on, named as the pool is.
  - name: process
    entrypoint: rollyard.flows.deployed.step
    work_pool: {name: process, job_variables: *variables}

  - name: kubernetes
    entrypoint: rollyard.flows.deployed.step
    work_pool: {name: kubernetes, job_variables: *variables}
