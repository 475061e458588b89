/* The program that the benchmarks trace: workload WORK COUNT, where main() lists the works.
 *
 * It writes to the file "timing" when it began and how long its work took, in nanoseconds.
 * steps.h holds one STEP(N) for each of its numbered functions.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#define TRACED __attribute__((noinline))

static volatile long sink;

TRACED long twice(long value)
{
	return 2 * value;
}

/* Like most functions it starts with a push, which the kernel emulates. Stepping takes far longer. */
TRACED void hit(long value)
{
	sink = twice(value);
}

/* Its only caller is known, and no branch comes before its return. */
TRACED long framed(long value)
{
	long first = twice(value);

	return first + twice(first) + value;
}

/* Its frame fills all of a stack's copy. */
TRACED void deep(long value)
{
	volatile char room[32 << 10];

	room[0] = 0;
	hit(value + room[0]);
}

/* As a JIT does, it makes pages executable one by one. Its hits come afterwards. */
static int protect_pages(long count)
{
	const long page = 4096, pages = 20000;
	char *area = mmap(NULL, pages * page, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	for (long i = 0; i < count; i++)
		if (mprotect(area + i / 2 % pages * page, page, PROT_READ | (i % 2 ? 0 : PROT_EXEC)))
			return -1;
	return 0;
}

TRACED long repeat(long turns)
{
	for (long i = 0; i < turns; i++)
		sink = twice(i);
	return turns;
}

struct box {
	long width, height, depth, weight;
};

TRACED void pack(const struct box *box)
{
	sink = twice(box->width + box->height + box->depth + box->weight);
}

#define STEP(number) \
	TRACED void step_##number(long value) \
	{ \
		sink = value + number; \
	}
#include "steps.h"
#undef STEP

#define STEP(number) step_##number,
static void (*const steps[])(long) = {
#include "steps.h"
};

/* Each bit of the path picks one of two calls, so each path has a stack of its own. */
TRACED void descend(long path, int depth)
{
	if (depth == 0) {
		hit(path);
	} else if (path >> (depth - 1) & 1) {
		descend(path, depth - 1);
		sink = 1;
	} else {
		sink = 0;
		descend(path, depth - 1);
	}
	sink = depth;
}

static long now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1000000000 + time.tv_nsec;
}

int main(int argc, char **argv)
{
	long began = now();

	if (argc != 3)
		return 2;
	long count = atol(argv[2]);
	if (strcmp(argv[1], "hits") == 0) {
		for (long i = 0; i < count; i++)
			hit(i);
	} else if (strcmp(argv[1], "waits") == 0) {
		if (puts("ready") < 0 || fflush(stdout) || getchar() != EOF)
			return 1;
		hit(count);
	} else if (strcmp(argv[1], "framed") == 0) {
		long sum = 0;
		for (long i = 0; i < count; i++)
			sum += framed(i);
		sink = sum;
	} else if (strcmp(argv[1], "deep") == 0) {
		for (long i = 0; i < count; i++)
			deep(i);
	} else if (strcmp(argv[1], "protects") == 0) {
		if (protect_pages(count))
			return 1;
		for (long i = 0; i < 100000; i++)
			hit(i);
	} else if (strcmp(argv[1], "turns") == 0) {
		for (long i = 0; i < count; i += 100)
			sink = repeat(100);
	} else if (strcmp(argv[1], "members") == 0) {
		for (long i = 0; i < count; i++)
			pack(&(struct box){ 1, 2, 3, 4 });
	} else if (strcmp(argv[1], "steps") == 0) {
		for (long i = 0; i < count; i++)
			for (long call = 0; call <= i % 3; call++)
				steps[i % (sizeof steps / sizeof *steps)](i);
	} else if (strcmp(argv[1], "sockets") == 0) {
		for (long i = 0; i < count; i++)
			close(socket(AF_INET, SOCK_STREAM, 0));
	} else {
		for (long i = 0; i < count; i++)
			descend(i, 16);
	}
	long took = now() - began;
	FILE *timing = fopen("timing", "w");
	if (!timing)
		return 1;
	fprintf(timing, "%ld %ld\n", began, took);
	return fclose(timing) != 0;
}
