// Graphile Worker's side of runs.py: node bench.js DATABASE_URL RUNS CALLERS PAUSE_MILLIS LANES.
// Prints runs a second, and the median milliseconds from a call to its job's start.

import { fork } from "node:child_process";
import { once } from "node:events";
import { setTimeout as sleep } from "node:timers/promises";
import { Logger, makeWorkerUtils, run } from "graphile-worker";

const connectionString = process.argv[2];
const [runs, callers, pause, lanes] = process.argv.slice(3).map(Number);
// A killed worker leaves its queues locked, so each measurement has tables of its own.
const schema = `bench_${process.send ? process.ppid : process.pid}`;
const options = { connectionString, schema, maxPoolSize: 32, logger: new Logger(() => () => {}) };

/** @returns {number} milliseconds since 1970, finer than Date.now() */
const now = () => performance.timeOrigin + performance.now();

/** The worker, in a process of its own. @param {(message: unknown) => void} tell */
async function work(tell) {
  /** @type {number[]} */
  const delays = [];
  /** @param {unknown} calledAt */
  const empty = (calledAt) => {
    if (delays.push(now() - /** @type {{ at: number }} */ (calledAt).at) === runs) {
      tell({ end: now(), median: delays.sort((a, b) => a - b)[runs >> 1] });
    }
  };
  await run({ ...options, concurrency: 32, taskList: { empty } });
  tell("ready");
}

async function call() {
  const worker = fork(process.argv[1], process.argv.slice(2));
  await once(worker, "message");
  const utils = await makeWorkerUtils(options);
  await sleep(500);
  const [done, start] = [once(worker, "message"), now()];
  let next = 0;
  const caller = async () => {
    for (let n = next++; n < runs; n = next++) {
      await utils.addJob("empty", { at: now() }, lanes ? { queueName: `lane ${n % lanes}` } : {});
      if (pause) await sleep(pause);
    }
  };
  await Promise.all(Array.from({ length: callers }, caller));
  const [{ end, median }] = await done;
  console.log(runs / ((end - start) / 1000), median);
  worker.kill("SIGKILL");
  await utils.release();
}

await (process.send ? work((message) => process.send?.(message)) : call());
