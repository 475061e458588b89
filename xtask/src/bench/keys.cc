// The program whose strings the benchmarks use as keys: keys COUNT
//
// Like the other workload, it writes to the file "timing" when it began and how long its work took.
#include <chrono>
#include <fstream>
#include <string>

struct Order {
    std::string symbol = "a symbol of some length";
    const char *characters = symbol.c_str();
};

static volatile long sink;

__attribute__((noinline)) long measure(const Order &order) { return order.symbol.size(); }

// It starts with a push, which the kernel emulates.
__attribute__((noinline)) void place(const Order &order) { sink = measure(order); }

static long now() { return std::chrono::steady_clock::now().time_since_epoch().count(); }

int main(int argc, char **argv)
{
    if (argc != 2)
        return 2;
    const Order order;
    const long began = now();
    for (long left = std::stol(argv[1]); left > 0; left--)
        place(order);
    const long took = now() - began;
    std::ofstream("timing") << began << ' ' << took << '\n';
}
