-- nbdev adds two kinds of link that would mislead.
function Link(link)
  -- To each definition in a hosted repository, and this project names none.
  if link.target:match("blob/main/dltoolkit/") then
    return {}
  end
  -- From any word in backticks to a definition of that name, which is often another thing.
  if link.target:match("api/.*%.html#") then
    return link.content
  end
end
