// Calls through every kind of pointer that C++ and its library have.
#include <algorithm>
#include <csetjmp>
#include <cstdio>
#include <functional>
#include <map>
#include <memory>
#include <sstream>
#include <stdexcept>
#include <variant>
#include <vector>

struct Named {
    virtual ~Named() = default;
    virtual std::string name() const { return "none"; }
};
struct Sized : virtual Named {
    virtual int size() const = 0;
    virtual Sized *copy() const = 0;
};
struct Printed : virtual Named {
    virtual void print(std::ostream &out) const { out << name() << ' ' << 1.5; }
};
struct Box final : Printed, Sized {
    std::string name() const override { return "box"; }
    int size() const override { throw std::out_of_range(name()); }
    Box *copy() const override { return new Box; }
};

struct Counter : std::streambuf {
    int count = 0;
    int overflow(int byte) override { return count++, byte; }
};

static std::jmp_buf recovery;

int main() {
    std::shared_ptr<Sized> box(Box().copy(), [](Sized *gone) { delete gone; });
    int (Sized::*volatile measure)() const = &Sized::size;
    Counter counter;
    std::ostream out(&counter);

    std::map<std::string, std::function<void()>> steps;
    steps["measure"] = [&] { ((*box).*measure)(); };
    steps["print"] = [&] { dynamic_cast<Printed &>(*box).print(out); };
    steps["visit"] = [&] {
        std::vector<std::variant<int, std::string, double>> all{2.5, "two", 2};
        std::sort(all.begin(), all.end());
        for (auto &one : all) std::visit([&](auto &value) { out << value; }, one);
    };
    for (auto &[name, step] : steps) {
        try {
            step();
        } catch (const std::exception &error) {
            out << name << error.what();
        }
    }

    void (*volatile leave)(std::jmp_buf, int) = std::longjmp;
    if (!setjmp(recovery)) leave(recovery, 1);
    std::printf("%d\n", counter.count);
}
