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
