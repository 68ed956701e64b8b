/* Persistent threads that share out the tasks of one job at a time. */
#pragma once

typedef struct Pool Pool;
typedef void Task(const void *job, int index, int thread);

/* The caller counts as one of the threads. NULL if memory is short. */
Pool *pool_create(int threads);
void pool_destroy(Pool *pool);

/* Runs task(job, index, thread) for each index below `count`. One caller at a time. */
void pool_run(Pool *pool, Task *task, const void *job, int count);
