// Much template code for a compiler to instantiate and optimise.
#include <map>
#include <regex>
#include <sstream>

int count(const std::string &text, const std::string &pattern)
{
	std::map<std::string, int> seen;
	std::istringstream words(text);
	std::regex wanted(pattern);

	for (std::string word; words >> word;)
		seen[std::regex_replace(word, wanted, "$1")]++;
	return seen.size();
}

#if SCALE > 1
// Each type of traits has a whole matcher of its own.
template <int N> struct Traits : std::regex_traits<char> {};

template <int N> int matches(const std::string &text, const std::string &pattern)
{
	int found = std::regex_search(text, std::basic_regex<char, Traits<N>>(pattern));

	if constexpr (N > 1)
		found += matches<N - 1>(text, pattern);
	return found;
}

template int matches<SCALE>(const std::string &, const std::string &);
#endif
