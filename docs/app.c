/* The program that the tutorial traces: a tiny web server that is its own client.
 * usage: app [REQUESTS] */
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

enum method { GET, HEAD };

struct request {
	enum method method;
	char path[32];
};

struct page {
	const char *path;
	int size;
};

static const struct page pages[] = { { "/index.html", 900 }, { "/logo.png", 14000 } };
static const char *const lines[] = { "GET /index.html", "GET /logo.png", "HEAD /index.html", "GET /Logo.png" };
static char buffer[16384];

static const struct page *find_page(const char *path)
{
	for (size_t i = 0; i < sizeof pages / sizeof *pages; i++)
		if (strcmp(pages[i].path, path) == 0)
			return &pages[i];
	return NULL;
}

__attribute__((noinline)) int serve(int fd, const struct request *req)
{
	const struct page *page = find_page(req->path);
	if (!page)
		return -ENOENT;
	int size = req->method == HEAD ? 64 : page->size;
	return send(fd, buffer, size, 0) == size ? size : -errno;
}

static struct request parse(const char *line)
{
	struct request req = { .method = line[0] == 'H' ? HEAD : GET };
	strncpy(req.path, strchr(line, ' ') + 1, sizeof req.path - 1);
	return req;
}

static int must(int result, const char *step)
{
	if (result < 0) {
		perror(step);
		exit(1);
	}
	return result;
}

int main(int argc, char **argv)
{
	struct sockaddr_in address = { .sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
	socklen_t length = sizeof address;
	int listener = must(socket(AF_INET, SOCK_STREAM, 0), "socket");
	int client = must(socket(AF_INET, SOCK_STREAM, 0), "socket");
	int requests = argc > 1 ? atoi(argv[1]) : 4, on = 1;

	must(bind(listener, (struct sockaddr *)&address, length), "bind");
	must(listen(listener, 1), "listen");
	must(getsockname(listener, (struct sockaddr *)&address, &length), "getsockname");
	must(connect(client, (struct sockaddr *)&address, length), "connect");
	int server = must(accept(listener, NULL, NULL), "accept");
	must(setsockopt(server, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on), "setsockopt");

	for (int i = 0; i < requests; i++) {
		struct request req = parse(lines[i % 4]);
		int sent = serve(server, &req);
		if (sent > 0)
			must(recv(client, buffer, sent, MSG_WAITALL), "recv");
	}
	return 0;
}
